"""What the verbs draw: tables, the live view, `watch` and the HTML report."""
