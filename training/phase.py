from models.protocols import Losses

Loss = Losses  # TRANSITIONAL
