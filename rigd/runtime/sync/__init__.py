"""What rigd does to the communication of a model. `rigd.train` and unedited scripts share it."""
