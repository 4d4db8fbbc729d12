#!/bin/sh
# Write the detections for a directory of images as CSV, and an annotated copy of each image:
#     examples/folder_job.sh images/ results/
# Run it again to resume, or after adding images. PEAKBOX_URL names the server.
set -eu

peakbox detect "$1" --min-score 0.5 -o "$2/boxes.csv" --draw "$2/drawn"
