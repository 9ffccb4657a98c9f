"""The job engine `verl`: turns a job into verl's Hydra overrides, and checks those. Runs on the laptop."""
