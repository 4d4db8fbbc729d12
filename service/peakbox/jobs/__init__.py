"""`peakbox detect`. Results are appended to a journal, from which other outputs are derived.

inputs, watch        input discovery
pending              the images and frames that have no result yet
job, resumable_job   a job that prints to stdout, and one that writes an output
output_writer        the outputs that are derived from the journal
sources, read_ahead  objects and archives: their listing, and reading them ahead of the model
streaming_job        a job on those sources
ray_*                the same job on a Ray cluster
resume/              the persistent state of a job
formats/             a module for each output format, and the format registry
layout               paths of per-image output files
rendering            annotated images and videos
summary              totals
"""
