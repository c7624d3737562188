"""The core that rigd.train and unedited scripts share inside a rank."""
