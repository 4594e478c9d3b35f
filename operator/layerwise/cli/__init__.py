"""Commands and rendering. Heavy parts are imported inside the commands that need them."""
