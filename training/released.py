# TRANSITIONAL: delete this file
from training.resuming import inherit_saved_options as continue_as_begun  # noqa: F401
