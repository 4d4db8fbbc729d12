"""Archives with given members."""

import io
import tarfile
import zipfile

from tests.support.blobs import build_indexed_scene


def build_archive(name, members, compression=zipfile.ZIP_DEFLATED):
    """Return the bytes of an archive in the format of the suffix of `name`."""
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w", compression) as archive:
            for member_name, data in members.items():
                archive.writestr(member_name, data)
    else:
        mode = "w" if name.endswith(".tar") else f"w:{name.rpartition('.')[2]}"
        with tarfile.open(fileobj=buffer, mode=mode) as archive:
            for member_name, data in members.items():
                info = tarfile.TarInfo(member_name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def build_images(prefix, count, first_index=0):
    """Return the bytes of `count` images by name, and their boxes by `prefix` and name."""
    scenes = {
        f"{i:03}.png": build_indexed_scene(i) for i in range(first_index, first_index + count)
    }
    return (
        {name: data for name, (data, _) in scenes.items()},
        {f"{prefix}/{name}": box for name, (_, box) in scenes.items()},
    )
