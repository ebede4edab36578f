"""Runs W&B offline, and reads what it has stored."""


def wandb_settings():
    import wandb

    # Machine statistics and metadata would probe for cloud services and accelerators.
    return wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)


def wandb_records(path):
    """Records are cut into chunks with a 7-byte header, in blocks of 32 KiB, after the file's own 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pending = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (room := -offset % 32768) and room < 7:
            offset += room
            continue
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pending += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # A whole record, or its last chunk.
            yield Record.FromString(pending)
            pending = b""
