def why_xla_is_faster(parts):
    return None
