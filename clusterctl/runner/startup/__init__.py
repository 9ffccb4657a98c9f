"""On the PYTHONPATH of a job that is watched for stalls, so that each Python imports its sitecustomize."""
