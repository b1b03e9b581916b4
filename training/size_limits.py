# TRANSITIONAL: delete this file
from models.limits import MAX_DEPTH, MAX_HEADS, MAX_SIDE, MAX_WIDTH  # noqa: F401
from training.architecture import check_vit_size  # noqa: F401
