"""The sizes that Helios was trained with, which its configs do not state."""

from polystage.models.stage import FrameLimits

SPACE, TIME = 8, 4  # pixels along a latent's side, and frames in each latent but a chunk's first
PATCH = 2  # latents along a token's side
GRID = SPACE * PATCH
CHUNK_LATENTS = 9
CHUNK_FRAMES = (CHUNK_LATENTS - 1) * TIME + 1
PROMPT_TOKENS = 512
# A chunk sees the video's first latent and its last 19. These are their places in time, by how coarsely they are seen.
MEMORIES = {"long": (4, range(1, 17)), "mid": (2, range(17, 19)), "short": (1, (0, 19))}
HISTORY = 19


def latent_size(bounds: FrameLimits | None, levels: int) -> tuple[int, int]:
    """The height and width in latents of the canvas for this size, or of the least there is."""
    grid = GRID << levels - 1
    height, width = (bounds.height, bounds.width) if bounds else (1, 1)
    return -(-height // grid) * grid // SPACE, -(-width // grid) * grid // SPACE
