"""What a file may claim. Each limit is far above real files, and bounds what a bad one costs."""

from fnrnn._errors import CheckpointError

MAX_DEPTH = 100
MAX_TENSORS = 250_000
MAX_NAME_LENGTH = 1_000
MAX_PICKLE_INSTRUCTIONS = 10_000_000
MAX_HEADER_BYTES = 100_000_000

# Compression, shared storage and zero strides all let tensors be larger than their file.
MAX_EXPANSION = 100
FREE_BYTES = 256 * 2**20

# Shared containers and ONNX functions are walked once for each place that refers to them.
MAX_REVISITS = 1_000_000


def check_limit(count: int, limit: int, what: str) -> None:
    """Refuse a file that has more than `limit` of `what`."""
    if count > limit:
        raise CheckpointError(f"the file is past the limit of {limit:,} {what}.")


def check_claim(claimed: int, file_size: int) -> None:
    """Refuse contents of `claimed` bytes that are out of proportion to their file."""
    if claimed > FREE_BYTES + MAX_EXPANSION * file_size:
        raise CheckpointError(
            f"the file has {file_size:,} bytes but claims to hold {claimed:,}, past the limit of "
            f"{MAX_EXPANSION} times its size plus {FREE_BYTES // 2**20} MiB."
        )
