"""The short names of GPU models."""

import re

_BRANDS = re.compile(r"\b(nvidia|tesla|geforce|quadro|generation|edition|gpu)\b")
_PACKAGING = re.compile(r"-(sxm|pcie|fhhl|dgxs)\S*| (sxm\d*|pcie|nvl|hbm\w+|\d+gb)\b")
_HOPPER_VARIANT = re.compile(r"\bh[128]00\b.*?\b(pcie|nvl)\b")
_MIG_PROFILE = re.compile(r"\b\d+g\.\d+gb\b")


def model_name(product: str) -> str:
    """`v100` for `Tesla V100-SXM2-16GB`, and `a100-1g.5gb` for one of an A100's MIG instances.

    Cards share a name only if they have the same processor, because speeds are learnt for each name. The PCIe and NVL
    versions of Hopper differ from the SXM one in cores or memory bandwidth, and a laptop's GPU is another chip.
    """
    card, _, profile = product.lower().partition(" mig ")
    words = _PACKAGING.sub("", _BRANDS.sub("", card)).split()
    return "-".join([*words, *_HOPPER_VARIANT.findall(card), *profile.split()]) or "gpu"


def is_mig_instance(model: str) -> bool:
    return bool(_MIG_PROFILE.search(model))
