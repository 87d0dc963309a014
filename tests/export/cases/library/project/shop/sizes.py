def block_for(cols):
    return max(16, 1 << (cols - 1).bit_length())
