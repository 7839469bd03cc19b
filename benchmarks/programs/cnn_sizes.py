"""What the convolutional programs share with their twins."""

INPUTS = {
    "resnet20": (32, 32, 32, 3),
    "resnet18": (32, 32, 32, 3),
    "resnet20_digits": (32, 32, 32, 3),
    "resnet18_digits": (32, 32, 32, 3),
    "digits": (64, 28, 28, 1),
    "atari": (32, 84, 84, 4),
    "atari_in_scan": (32, 84, 84, 4),
    "atari_ensemble": (32, 84, 84, 4),
    "mobilenet": (32, 32, 32, 3),
    "decoder": (32, 4, 4, 256),
}
RESNETS = {"resnet20": ((16, 32, 64), 3), "resnet18": ((64, 128, 256, 512), 2)}  # Widths, and blocks of each.
RESNETS |= {f"{name}_digits": sizes for name, sizes in RESNETS.items()}
MOBILE_BLOCKS = (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)  # Width and stride.
STEPS, MEMBERS = 4, 3
