"""A name that pickled optimizers of format version 1 refer to."""


class Driver:
    """Holds a pickle's attributes until `Runner.from_release` has read them."""
