"""Pure decisions: values go in, results and their reasons come out."""
