"""One module or package per detector family: network, decoding and losses."""
