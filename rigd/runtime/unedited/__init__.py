"""Code that enters an unedited script, through sitecustomize, once that has imported torch."""
