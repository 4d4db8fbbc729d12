"""The image's health check: exits with status 0 while the server is ready."""

import os
import sys
from http.client import HTTPConnection  # urllib would obey the HTTP_PROXY that Docker passes in

connection = HTTPConnection("127.0.0.1", int(os.environ["PEAKBOX_PORT"]))
connection.request("GET", "/readyz")
response = connection.getresponse()
print(response.status, response.read().decode())
sys.exit(response.status != 200)
