"""Seeds that follow from what they are for, so that no random state has to be stored or shared."""

import hashlib


def derive_seed(*purpose: int | str) -> int:
    """A 63-bit seed that depends on the arguments alone, in every process and Python version."""
    digest = hashlib.blake2b("\0".join(map(str, purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
