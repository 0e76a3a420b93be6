"""Writes protobuf fields and TFRecord frames, so that a test can make what no library would."""

import struct


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *values):
    """One integer, or bytes in any number of parts."""
    if values and isinstance(values[0], int):
        return varint(number << 3) + varint(*values)
    return b"".join([varint(number << 3 | 2), varint(sum(map(len, values))), *values])


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRCS = [_crc_of_byte(byte) for byte in range(256)]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRCS[(crc ^ byte) & 255]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def frame(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)
