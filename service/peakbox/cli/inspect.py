"""`peakbox inspect`."""

from typing import Annotated

import typer

from peakbox.cli.output import describe_ap_drops, describe_card, describe_check, format_table
from peakbox.store.locate import resolve_model_path


def inspect(
    model: Annotated[str, typer.Argument(help="A model file, or the name of a pulled model.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the model card as JSON.")] = False,
) -> None:
    """Show a model's labels, preprocessing and NMS settings, and its verification results."""
    from peakbox.store.model_file import read_model_file

    model_file = read_model_file(resolve_model_path(model))
    card = model_file.card
    if as_json:
        print(card.model_dump_json(indent=2))
        return
    rows = {
        "model": f"{model_file.name}, revision {model_file.revision}, format {card.format}",
        **describe_card(card),
        "candidates": str(card.top_k),
        "checkpoint": f"SHA-256 {card.checkpoint_sha256}",
        "check": describe_check(card.check) if card.check else "none",
        **describe_ap_drops(card),
    }
    rows |= {f"assumed {number}": text for number, text in enumerate(card.assumptions, 1)}
    print(format_table(rows))
