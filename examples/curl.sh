#!/bin/sh
# Detect objects in an image: examples/curl.sh image.jpg
set -eu

curl --silent --show-error --fail-with-body \
    --header "Authorization: Bearer ${PEAKBOX_API_KEY:-}" \
    --data-binary "@$1" \
    "${PEAKBOX_URL:-http://127.0.0.1:8000}/v1/detect?min_score=0.5"
