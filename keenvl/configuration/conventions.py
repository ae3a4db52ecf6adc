"""What transformers' files and arguments have in common, for models, processors and exports alike."""

import json

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
IGNORED = -100  # the label that losses skip
COMPUTED = (".inv_freq", ".position_ids")  # buffers that older checkpoints stored


def text_of(content: bytes) -> str:
    """Whichever byte-order mark and line ends an editor gave the file."""
    return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
