"""The code that both the laptop and a job's processes use. It is shipped with each job."""
