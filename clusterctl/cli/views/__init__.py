"""What the command line shows on the user's machine: tables, live views of runs, and the HTML report."""
