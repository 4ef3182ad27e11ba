"""Minimal CZI, LIF and ND2 files, for which no library under a permissive license has a writer."""

import struct
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

_CZI_PIXEL_TYPES = {("uint8", 1): 0, ("uint16", 1): 1, ("uint8", 3): 3}
_CZI_FIRST_OFFSET = 544
_ND2_MAGIC = 0x0ABECEDA
_ND2_FRAME_NAME_BYTES = 4072
_ND2_MAP_END = b"ND2 CHUNK MAP SIGNATURE 0000001!"


def _pack_czi_segment(name, content):
    return struct.pack("<16sqq", name, len(content), len(content)) + content


def write_czi(path, tiles, metadata=""):
    """Write ``tiles``: (pixels, start per axis), optionally followed by a downsampling factor."""
    body = b""
    entries = []
    for pixels, starts, *factor in tiles:
        factor = factor[0] if factor else 1
        stored_sizes = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        starts = {"X": 0, "Y": 0} | starts
        pixel_type = _CZI_PIXEL_TYPES[pixels.dtype.name, np.atleast_3d(pixels).shape[2]]
        offset = _CZI_FIRST_OFFSET + len(body)
        fields = (b"DV", pixel_type, offset, 0, 0, 2 * (factor > 1), len(starts))
        entry = struct.pack("<2siqiiB5xi", *fields)
        for axis, start in starts.items():
            stored_size = stored_sizes.get(axis, 1)
            size = stored_size * factor if axis in stored_sizes else 1
            entry += struct.pack("<4siifi", axis.encode(), start, size, 0, stored_size)
        header = (struct.pack("<iiq", 0, 0, pixels.nbytes) + entry).ljust(256, b"\0")
        body += _pack_czi_segment(b"ZISRAWSUBBLOCK", header + pixels.tobytes())
        entries.append(entry)
    directory_offset = _CZI_FIRST_OFFSET + len(body)
    directory = struct.pack("<i124x", len(entries)) + b"".join(entries)
    body += _pack_czi_segment(b"ZISRAWDIRECTORY", directory)
    header = struct.pack("<ii44xqq444x", 1, 0, directory_offset, _CZI_FIRST_OFFSET + len(body))
    xml = f"<ImageDocument><Metadata>{metadata}</Metadata></ImageDocument>".encode()
    body += _pack_czi_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    path.write_bytes(_pack_czi_segment(b"ZISRAWFILE", header) + body)


def write_lif(path, images):
    """Write ``images``: per name, the pixels, their axes, (step, unit) per axis and dye names."""
    root = Element("LMSDataContainerHeader", Version="2")
    children = SubElement(SubElement(root, "Element", Name="project"), "Children")
    blocks = b""
    for name, (pixels, axes, steps, dyes) in images.items():
        element = SubElement(children, "Element", Name=name)
        image = SubElement(SubElement(element, "Data"), "Image")
        description = SubElement(image, "ImageDescription")
        channels = SubElement(description, "Channels")
        dimensions = SubElement(description, "Dimensions")
        channel_stride = pixels.strides[axes.index("C")] if "C" in axes else 0
        for index, dye in enumerate(dyes):
            fields = {"DataType": 0, "ChannelTag": 0, "Resolution": 8 * pixels.itemsize, "Min": 0}
            fields |= {"Max": 255, "Unit": "", "LUTName": "Gray", "IsLUTInverted": 0, "BitInc": 0}
            fields |= {"NameOfMeasuredQuantity": "", "BytesInc": index * channel_stride}
            channel = SubElement(channels, "ChannelDescription", _format_values(fields))
            dye_property = SubElement(channel, "ChannelProperty")
            SubElement(dye_property, "Key").text = "DyeName"
            SubElement(dye_property, "Value").text = dye
        for axis, size, stride in zip(axes, pixels.shape, pixels.strides, strict=True):
            if axis != "C":
                step, unit = steps.get(axis, (1, ""))
                fields = {"DimID": ".XYZT.....M".index(axis), "NumberOfElements": size, "Origin": 0}
                fields |= {"Length": step * (size - 1), "Unit": unit, "BytesInc": stride}
                SubElement(dimensions, "DimensionDescription", _format_values(fields), BitInc="0")
        SubElement(element, "Memory", Size=str(pixels.nbytes), MemoryBlockID=name)
        fields = (0x70, 14 + 2 * len(name), 0x2A, pixels.nbytes, 0x2A, len(name))
        blocks += struct.pack("<IIBQBI", *fields) + name.encode("utf-16-le") + pixels.tobytes()
    xml = tostring(root, "unicode")
    header = struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml))
    path.write_bytes(header + xml.encode("utf-16-le") + blocks)


def _format_values(fields):
    return {name: str(value) for name, value in fields.items()}


def _pack_nd2_item(name, value):
    encoded_name = (name + "\0").encode("utf-16-le")
    match value:
        case bool():
            code, content = 1, struct.pack("<?", value)
        case int():
            code, content = 2, struct.pack("<i", value)
        case float():
            code, content = 6, struct.pack("<d", value)
        case str():
            code, content = 8, (value + "\0").encode("utf-16-le")
        case _:
            items = value.items() if isinstance(value, dict) else [("", item) for item in value]
            body = b"".join(_pack_nd2_item(*item) for item in items)
            size = 2 + len(encoded_name) + 12 + len(body)
            code, content = 11, struct.pack("<IQ", len(value), size) + body + bytes(8 * len(value))
    return struct.pack("<BB", code, len(name) + 1) + encoded_name + content


def _pack_nd2_chunk(name, content):
    return struct.pack("<IIQ", _ND2_MAGIC, len(name), len(content)) + name + content


def write_nd2(path, frames, loops, channel_names, pixel_size):
    """Write ``frames`` of shape (n, Y, X, components). ``loops`` has (type code, parameters)."""
    frame_count, height, width, component_count = frames.shape
    attributes = {"uiWidth": width, "uiWidthBytes": frames[0, 0].nbytes, "uiHeight": height}
    attributes |= {"uiComp": component_count, "uiSequenceCount": frame_count}
    attributes |= dict.fromkeys(["uiBpcInMemory", "uiBpcSignificant"], 8 * frames.itemsize)
    plane = {"uiCompCount": component_count // len(channel_names)}
    plane["pFluorescentProbe"] = {"m_sName": ""}
    planes = {f"a{i}": plane | {"sDescription": name} for i, name in enumerate(channel_names)}
    picture = {"bCalibrated": pixel_size is not None, "dCalibration": pixel_size or 0.0}
    picture["sPicturePlanes"] = {"uiCount": len(planes), "sPlaneNew": planes}
    chunks = {
        b"ImageAttributesLV!": _pack_nd2_item("SLxImageAttributes", attributes),
        b"ImageMetadataSeqLV|0!": _pack_nd2_item("SLxPictureMetadata", picture),
    }
    experiment = None
    for code, parameters in reversed(loops):
        inner_loops = {"ppNextLevelEx": [experiment]} if experiment else {}
        experiment = {"eType": code, "uLoopPars": parameters} | inner_loops
    if experiment:
        chunks[b"ImageMetadataLV!"] = _pack_nd2_item("SLxExperiment", experiment)
    for index, frame in enumerate(frames):
        chunks[b"ImageDataSeq|%d!" % index] = bytes(8) + frame.tobytes()
    content = _pack_nd2_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"))
    chunk_map = b""
    for name, chunk in chunks.items():
        chunk_map += name + struct.pack("<QQ", len(content), len(chunk))
        content += _pack_nd2_chunk(name.ljust(_ND2_FRAME_NAME_BYTES, b"\0"), chunk)
    chunk_map += _ND2_MAP_END + struct.pack("<Q", len(content))
    path.write_bytes(content + _pack_nd2_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map))
