"""The Ray actors that hold the models, and the driver's side of starting, placing and calling them."""
