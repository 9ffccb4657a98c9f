"""The job engine `openrlhf`: turns a job into OpenRLHF's flags, and checks those. Runs on the laptop."""
