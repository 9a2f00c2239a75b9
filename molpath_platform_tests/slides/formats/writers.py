"""Write a simulated H&E image in the layouts of scanners and converters."""

import struct

import cv2
import imagecodecs
import numpy as np
import pydicom
import tifffile
import zarr

from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import TileReader

TILE_PX = 128
GLASS_PX = 64


def draw_section(seed=0, width=384, height=320):
    """Return eosin with round nuclei at 0.5 µm/px, with glass above it and to its left."""
    rng = np.random.default_rng(seed)
    rgb = np.full((height, width, 3), (228, 165, 202), np.uint8)
    for centre in rng.integers(0, (width, height), (width * height // 700, 2)).tolist():
        cv2.circle(rgb, centre, 5, (95, 60, 140), -1)
    rgb[:GLASS_PX] = rgb[:, :GLASS_PX] = 242
    return cv2.GaussianBlur(rgb, (0, 0), 0.7)


SECTION = draw_section()


def blur_image(rgb, sigma_px):
    return cv2.GaussianBlur(rgb, (0, 0), sigma_px)


def shrink_image(rgb, factor):
    return cv2.resize(rgb, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def convert_to_ycbcr(rgb):
    return np.ascontiguousarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])


def cut_tiles(image):
    """Return the tiles of `image` by rows. Those at the edges are padded with zeros."""
    padded = cv2.copyMakeBorder(
        image, 0, -len(image) % TILE_PX, 0, -image.shape[1] % TILE_PX, cv2.BORDER_CONSTANT
    )
    return [
        padded[y : y + TILE_PX, x : x + TILE_PX].copy()
        for y in range(0, len(padded), TILE_PX)
        for x in range(0, padded.shape[1], TILE_PX)
    ]


def encode_jpeg2000(tile, mct=False):
    return imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True, mct=mct)


def read_square(path, side_px=320, corner=(0, 0), downsample=1, **options):
    with Slide(path, **options) as slide:
        batch = TileReader(slide, side_px, side_px // downsample).read_batch(np.array([corner]))
    assert batch.readable.all()
    return batch.pixels[0]


def read_header(path):
    with Slide(path) as slide:
        return slide.header


def assert_shows(path, rgb=SECTION, max_error=1.0, corner=(0, 0)):
    """Assert that a slide shows `rgb` at `corner`, at full and at quarter resolution."""
    side_px = min(rgb.shape[:2])
    expected = rgb[:side_px, :side_px]
    assert cv2.absdiff(read_square(path, side_px, corner), expected).mean() < max_error
    reduced = read_square(path, side_px, corner, downsample=4)
    np.testing.assert_allclose(reduced.mean((0, 1)), expected.mean((0, 1)), atol=3)


def describe_ome(axes="YXS", mpp=0.5, **attributes):
    sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
    return {"axes": axes} | sizes | attributes


def write_tiff(path, image=SECTION, encode=None, **options):
    """Write a tiled image. `encode` compresses one tile in place of tifffile."""
    defaults = {"photometric": "rgb", "tile": (TILE_PX, TILE_PX), "metadata": describe_ome()}
    if ".ome." not in path.name:
        defaults |= {"metadata": None, "resolution": (20_000, 20_000), "resolutionunit": 3}
    data = (encode(tile) for tile in cut_tiles(image)) if encode else image
    tifffile.imwrite(path, data, shape=image.shape, dtype=image.dtype, **defaults | options)
    return path


def write_ome_scenes(path, scenes):
    """Write an OME-TIFF with an image for each (name, pixels, mpp)."""
    with tifffile.TiffWriter(path) as writer:
        for name, rgb, mpp in scenes:
            metadata = describe_ome(mpp=mpp, Name=name)
            writer.write(rgb, photometric="rgb", tile=(TILE_PX, TILE_PX), metadata=metadata)
    return path


def build_dataset(**elements):
    dataset = pydicom.Dataset()
    for keyword, value in elements.items():
        setattr(dataset, keyword, value)
    return dataset


def write_dicom(path, frames, syntax, photometric, *, has_offsets=True, fragments=1, **elements):
    """Write one instance of the series `1.2.3`. By default, it has the size of `SECTION`."""
    measures = build_dataset(PixelSpacing=elements.pop("PixelSpacing", [0.0005, 0.0005]))
    defaults = {
        "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
        "SOPInstanceUID": pydicom.uid.generate_uid(entropy_srcs=[path.name]),
        "SeriesInstanceUID": "1.2.3",
        "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        "DimensionOrganizationType": "TILED_FULL",
        "TotalPixelMatrixRows": SECTION.shape[0],
        "TotalPixelMatrixColumns": SECTION.shape[1],
        "NumberOfFrames": len(frames),
        "Rows": TILE_PX,
        "Columns": TILE_PX,
        "SamplesPerPixel": 3,
        "PhotometricInterpretation": photometric,
        "PlanarConfiguration": 0,
        "PixelRepresentation": 0,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "SharedFunctionalGroupsSequence": [build_dataset(PixelMeasuresSequence=[measures])],
    }
    dataset = build_dataset(**defaults | elements)
    frames = [bytes(frame) for frame in frames]
    if syntax == pydicom.uid.ExplicitVRLittleEndian:
        dataset.add_new("PixelData", "OB", b"".join(frames))
    else:
        data = pydicom.encaps.encapsulate(frames, fragments, has_bot=has_offsets)
        dataset.add_new("PixelData", "OB", data)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_zarr_image(group, pixels, axes="cyx", mpp=0.5, unit="micrometer", **attributes):
    """Add a pyramid of two levels to `group`, as OME-Zarr 0.4 or, in Zarr format 3, 0.5."""
    datasets = []
    for level, step in enumerate((1, 2)):
        reduced = pixels[tuple(slice(None, None, step if a in "yx" else 1) for a in axes)]
        chunks = tuple(100 if axis in "yx" else 1 for axis in axes)
        options = {"compressors": {"id": "blosc"}} if group.metadata.zarr_format == 2 else {}
        group.create_array(str(level), data=reduced, chunks=chunks, **options)
        scale = [mpp * step if axis in "yx" else 1 for axis in axes]
        transform = {"type": "scale", "scale": scale}
        datasets.append({"path": str(level), "coordinateTransformations": [transform]})
    described_axes = [{"name": a} | ({"unit": unit} if a in "yx" and unit else {}) for a in axes]
    multiscale = {"name": attributes.pop("name", ""), "axes": described_axes, "datasets": datasets}
    attributes["multiscales"] = [multiscale]
    group.attrs.update(attributes if group.metadata.zarr_format == 2 else {"ome": attributes})


def write_zarr(path, pixels=None, zarr_format=2, **options):
    pixels = SECTION.transpose(2, 0, 1) if pixels is None else pixels
    write_zarr_image(zarr.open_group(path, mode="w", zarr_format=zarr_format), pixels, **options)
    return path


def write_czi(path, *, is_jpegxr=True, bit_count=8, mpp=0.5, gap_px=0):
    """Write `SECTION` as a scanner does. pylibCZIrw writes no JPEG XR, and always a z axis."""

    def pack_segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    distances = "".join(
        f'<Distance Id="{axis}"><Value>{mpp * 1e-6:g}</Value></Distance>' for axis in "XY"
    )
    image = {"SizeX": 384, "SizeY": 320, "SizeS": 1, "ComponentBitCount": bit_count}
    fields = "".join(f"<{key}>{value}</{key}>" for key, value in image.items())
    xml = (
        f"<ImageDocument><Metadata><Information><Image>{fields}</Image></Information>"
        f"<Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    pixels = SECTION if bit_count == 8 else SECTION.astype("<u2") << (bit_count - 8)
    pixel_type = 3 if bit_count == 8 else 4  # Bgr24 or Bgr48.
    compression = 4 if is_jpegxr else 0
    header_bytes = 32 + 512
    body = pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    entries = []
    # Level 0 is a mosaic of overlapping camera frames.
    corners = [(x, y) for y in (0, 96, 192) for x in (0, 112, 224)]
    subblocks = [(x, y, pixels[y : y + 128, x : x + 160], 1) for x, y in corners]
    subblocks.append((0, 0, shrink_image(pixels, 4), 4))
    for index, (x, y, tile, downsample) in enumerate(subblocks):
        height, width, _ = tile.shape
        dimensions = [
            (b"X", x - 5000 + (gap_px if x else 0), width * downsample, width),
            (b"Y", y + 3000, height * downsample, height),
            *((name, start, 1, 1) for name, start in ((b"C", 0), (b"S", 0), (b"M", index))),
        ]
        location = (pixel_type, header_bytes + len(body), 0, compression)
        pyramid_type = 2 if downsample > 1 else 0
        entry = struct.pack("<2siqiiB5xi", b"DV", *location, pyramid_type, len(dimensions))
        entry += b"".join(
            struct.pack("<4siifi", name, start, size, 0, stored_size)
            for name, start, size, stored_size in dimensions
        )
        tile = np.ascontiguousarray(tile)
        data = _encode_zeiss_jpegxr(tile) if is_jpegxr else tile[..., ::-1].tobytes()
        subblock_header = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
        body += pack_segment(b"ZISRAWSUBBLOCK", subblock_header + data)
        entries.append(entry)
    directory_offset = header_bytes + len(body)
    body += pack_segment(
        b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries)
    )
    offsets = struct.pack("<qqiq", directory_offset, header_bytes, 0, header_bytes + len(body))
    header = pack_segment(b"ZISRAWFILE", (struct.pack("<i48x", 1) + offsets).ljust(512, b"\0"))
    path.write_bytes(header + body + pack_segment(b"ZISRAWATTDIR", bytes(256)))
    return path


def _encode_zeiss_jpegxr(tile):
    """Zeiss declares 8-bit pixels as 24bppBGR, whose GUID ends in 0C, and not as 24bppRGB."""
    guid_end = bytes.fromhex("b1853d77768dc9")
    return bytes(imagecodecs.jpegxr_encode(tile, 1.0)).replace(
        guid_end + b"\x0d", guid_end + b"\x0c"
    )


def write_vsi(path, layers):
    """Write an Olympus VSI with a JPEG stack for each (stack number, name, pixels, mpp)."""

    def pack_volume(fields):
        """Pack (type, tag, payload) fields, each of which links to the next."""
        content = b""
        for index, (field_type, tag, payload) in enumerate(fields, 1):
            next_offset = 24 + len(content) + 16 + len(payload) if index < len(fields) else 0
            content += struct.pack("<IiII", field_type, tag, next_offset, len(payload)) + payload
        return struct.pack("<HHIqII", 24, 21321, 0, 24, len(fields), 0) + content

    volume_type = 0x10000001
    fields = []
    for stack_number, name, rgb, mpp in layers:
        properties = [
            (259, 2053, struct.pack("<4i", 0, 0, rgb.shape[1], rgb.shape[0])),
            (260, 2019, struct.pack("<2d", mpp, mpp)),
            (8192, 2030, f"{name}\0".encode("utf-16-le")),
        ]
        frame = pack_volume([(volume_type, 2018, pack_volume(properties))])
        fields.append((volume_type, 2002, frame))
        stack_directory = path.with_name(f"_{path.stem}_") / f"stack{stack_number}"
        stack_directory.mkdir(parents=True)
        (stack_directory / "frame_t.ets").write_bytes(_pack_ets(rgb))
    path.write_bytes(b"II*\0\0\0\0\0" + pack_volume(fields) + bytes(32))
    return path


def _pack_ets(rgb):
    image_header = struct.pack("<4s9I68x", b"ETS", 0x30003, 2, 3, 4, 2, 90, TILE_PX, TILE_PX, 1)
    content = (image_header + b"\xff" * 3).ljust(228, b"\0")
    records = []
    for index, tile in enumerate(cut_tiles(rgb)):
        row, column = divmod(index, -(-rgb.shape[1] // TILE_PX))
        data = imagecodecs.jpeg8_encode(tile, 95)
        records.append(struct.pack("<5IQII", 4, column, row, 0, 0, 64 + len(content), len(data), 0))
        content += data
    header = struct.pack(
        "<4s3IQIIQI", b"SIS", 64, 2, 4, 64, 228, 0, 64 + len(content), len(records)
    )
    return header.ljust(64, b"\0") + content + b"".join(records)
