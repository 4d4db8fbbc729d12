"""The published models that `peakbox pull` knows by name.

Names start with their toolkit, so that `yolov3` stays free for users' own exports.
"""

from dataclasses import dataclass, replace

from peakbox.card import Card
from peakbox.label_sets import COCO


@dataclass(frozen=True)
class RemoteFile:
    url: str
    sha256: str = ""  # or a prefix of it, if the publisher gives no more
    directory: str = ""

    @property
    def path(self) -> str:
        """The relative path in a mirror."""
        return self.directory + self.url.rpartition("/")[2]


@dataclass(frozen=True)
class ZooEntry:
    family: str
    accuracy: str  # as published
    width: int
    height: int
    megabytes: float  # approximate download size
    license: str
    files: tuple[RemoteFile, ...]  # the weights come first
    arch: str | None = None
    labels: tuple[str, ...] = COCO
    resize: str | None = None  # a `--resize` mode that overrides the one in the files
    repository: str | None = None  # on the Hugging Face hub
    template: str | None = None  # a file in shipped/, with which `pull` needs no export
    legacy_defect: str | None = None  # in files of a format before _FIXED_IN_FORMAT


_GITHUB_RAW_URL = "https://raw.githubusercontent.com"
_APACHE = "Apache-2.0"
_FIXED_IN_FORMAT = 3


def _build_detr_entry() -> ZooEntry:
    repository, commit = "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
    hashes = {
        "model.safetensors": "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
        "config.json": "e7bcf3992363f27717a863f14b193140ad2e41d4338ee012730e58a92cae17e6",
        "preprocessor_config.json": (
            "0673fea2a6d3cf92cdbab3c7426c0ecdf8a4729a2a4d5199033dcd66a2b8759b"
        ),
    }
    root = f"https://huggingface.co/{repository}/resolve/{commit}"
    files = tuple(
        RemoteFile(f"{root}/{name}", sha, "detr-resnet-50/") for name, sha in hashes.items()
    )
    return ZooEntry(
        "detr",
        "AP 42.0 at 800",
        640,
        480,
        167,
        _APACHE,
        files,
        repository=repository,
        template="detr-resnet-50.template.xz",
        legacy_defect="stretches portrait images to a landscape shape, reducing accuracy",
    )


def _parse_hashed_url(url: str) -> tuple[RemoteFile]:
    return (RemoteFile(url, url.removesuffix(".pth").rpartition("-")[2]),)


def _build_mmdet_entry(
    family: str, arch: str, ap: str, size: tuple[int, int], megabytes: int, path: str
) -> ZooEntry:
    files = _parse_hashed_url(f"https://download.openmmlab.com/mmdetection/v2.0/{path}.pth")
    return ZooEntry(family, f"AP {ap}", *size, megabytes, _APACHE, files, f"mmdet_{arch}")


def _build_torchvision_entry(
    family: str, arch: str, ap: str, size: tuple[int, int], megabytes: int, name: str
) -> ZooEntry:
    files = _parse_hashed_url(f"https://download.pytorch.org/models/{name}.pth")
    return ZooEntry(family, f"AP {ap}", *size, megabytes, "BSD-3-Clause", files, f"tv_{arch}")


def _build_darknet_entry(
    accuracy: str,
    side: int,
    megabytes: float,
    weights: RemoteFile,
    cfg: RemoteFile,
    resize: str | None = None,
) -> ZooEntry:
    return ZooEntry(
        "yolo", accuracy, side, side, megabytes, "public domain", (weights, cfg), resize=resize
    )


def _build_pjreddie_entry(
    name: str,
    accuracy: str,
    side: int,
    megabytes: float,
    cfg_hash: str,
    commit: str = "f6afaabcdf85f77e7aff2ec55c020c0e297c77f9",
) -> ZooEntry:
    cfgs = f"{_GITHUB_RAW_URL}/pjreddie/darknet/{commit}/cfg"
    weights = RemoteFile(f"https://pjreddie.com/media/files/{name}.weights")
    return _build_darknet_entry(
        accuracy, side, megabytes, weights, RemoteFile(f"{cfgs}/{name}.cfg", cfg_hash), "letterbox"
    )


def _build_yolov3_tiny_entry() -> ZooEntry:
    """Pin the cfg with `mask = 1,2,3`, as in training. Later cfgs have `0,1,2`."""
    commit = "481d9d98abc8ef1225feac45d04a9514935832bf"
    cfg_hash = "f9bd093dcb1e594b36714a540b8668bd140f7439a7d53f36a00b1250dfa46920"
    entry = _build_pjreddie_entry("yolov3-tiny", "AP50 33.1", 416, 34, cfg_hash, commit)
    return replace(entry, legacy_defect="gives small objects boxes of half their size")


def _build_alexeyab_entry(
    name: str, accuracy: str, side: int, megabytes: float, release: str, cfg_hash: str
) -> ZooEntry:
    cfgs = f"{_GITHUB_RAW_URL}/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg"
    weights = RemoteFile(
        f"https://github.com/AlexeyAB/darknet/releases/download/{release}/{name}.weights"
    )
    return _build_darknet_entry(
        accuracy, side, megabytes, weights, RemoteFile(f"{cfgs}/{name}.cfg", cfg_hash)
    )


def _build_yolo_fastest_entry(
    name: str, accuracy: str, megabytes: float, weights_hash: str, cfg_hash: str
) -> ZooEntry:
    commit = f"{_GITHUB_RAW_URL}/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70"
    stem = f"{commit}/ModelZoo/yolo-fastest-1.1_coco/{name}"
    weights, cfg = RemoteFile(f"{stem}.weights", weights_hash), RemoteFile(f"{stem}.cfg", cfg_hash)
    return _build_darknet_entry(accuracy, 320, megabytes, weights, cfg)


def _build_ultraface_entry(arch: str, megabytes: float, path: str, sha256: str) -> ZooEntry:
    repository = f"{_GITHUB_RAW_URL}/Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB"
    file = RemoteFile(
        f"{repository}/dffdddda9794a50607cba8f318507a28c1c27cab/models/{path}", sha256
    )
    return ZooEntry(
        "ssd", "WIDER FACE easy 78.7", 320, 240, megabytes, "MIT", (file,), arch, ("face",)
    )


def _build_yolox_entry(name: str, ap: str, side: int, megabytes: float) -> ZooEntry:
    release = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
    files = (RemoteFile(f"{release}/yolox_{name}.onnx"),)
    return ZooEntry("yolox", f"AP {ap}", side, side, megabytes, _APACHE, files, "yolox")


DEFAULT_MODEL = "detr-resnet-50"
ZOO = {
    DEFAULT_MODEL: _build_detr_entry(),
    "mmdet-cornernet-hg104": _build_mmdet_entry(
        "cornernet", "cornernet_hg104", "41.2 with flip", (511, 511), 805,
        "cornernet/cornernet_hourglass104_mstest_8x6_210e_coco/"
        "cornernet_hourglass104_mstest_8x6_210e_coco_20200825_150618-79b44c30",
    ),
    "mmdet-cornernet-hg104-10x5": _build_mmdet_entry(
        "cornernet", "cornernet_hg104", "41.2 with flip", (511, 511), 805,
        "cornernet/cornernet_hourglass104_mstest_10x5_210e_coco/"
        "cornernet_hourglass104_mstest_10x5_210e_coco_20200824_185720-5fefbf1c",
    ),
    "mmdet-centernet-r18": _build_mmdet_entry(
        "centernet", "centernet_r18", "25.9", (512, 512), 57,
        "centernet/centernet_resnet18_140e_coco/"
        "centernet_resnet18_140e_coco_20210705_093630-bb5b3bf7",
    ),
    "mmdet-centernet-r18-dcn": _build_mmdet_entry(
        "centernet", "centernet_r18_dcn", "29.5", (512, 512), 58,
        "centernet/centernet_resnet18_dcnv2_140e_coco/"
        "centernet_resnet18_dcnv2_140e_coco_20210702_155131-c8cd631f",
    ),
    "mmdet-fcos-r50": _build_mmdet_entry(
        "fcos", "fcos_r50", "36.6", (1333, 800), 129,
        "fcos/fcos_r50_caffe_fpn_gn-head_1x_coco/fcos_r50_caffe_fpn_gn-head_1x_coco-821213aa",
    ),
    "mmdet-fovea-r50": _build_mmdet_entry(
        "foveabox", "fovea_r50", "36.5", (1333, 800), 146,
        "foveabox/fovea_r50_fpn_4x4_1x_coco/fovea_r50_fpn_4x4_1x_coco_20200219-ee4d5303",
    ),
    "mmdet-ssd300": _build_mmdet_entry(
        "ssd", "ssd300", "25.5", (300, 300), 137,
        "ssd/ssd300_coco/ssd300_coco_20210803_015428-d231a06e",
    ),
    "mmdet-yolov3-608": _build_mmdet_entry(
        "yolo", "yolov3_d53", "33.7", (608, 608), 248,
        "yolo/yolov3_d53_mstrain-608_273e_coco/"
        "yolov3_d53_mstrain-608_273e_coco_20210518_115020-a2c3acb8",
    ),
    "mmdet-yolov3-416": _build_mmdet_entry(
        "yolo", "yolov3_d53", "30.9", (416, 416), 248,
        "yolo/yolov3_d53_mstrain-416_273e_coco/yolov3_d53_mstrain-416_273e_coco-2b60fcd9",
    ),
    "mmdet-yolov3-320": _build_mmdet_entry(
        "yolo", "yolov3_d53", "27.9", (320, 320), 248,
        "yolo/yolov3_d53_320_273e_coco/yolov3_d53_320_273e_coco-421362b6",
    ),
    "torchvision-fcos-r50": _build_torchvision_entry(
        "fcos", "fcos_r50", "39.2", (1333, 800), 130, "fcos_resnet50_fpn_coco-99b0c9b7"
    ),
    "torchvision-retinanet-r50": _build_torchvision_entry(
        "retinanet", "retinanet_r50", "36.4", (1333, 800), 136,
        "retinanet_resnet50_fpn_coco-eeacb38b",
    ),
    "torchvision-ssd300": _build_torchvision_entry(
        "ssd", "ssd300", "25.1", (300, 300), 143, "ssd300_vgg16_coco-b556d3b4"
    ),
    "torchvision-ssdlite320": _build_torchvision_entry(
        "ssd", "ssdlite320", "21.3", (320, 320), 14, "ssdlite320_mobilenet_v3_large_coco-a79551df"
    ),
    "darknet-yolov2": _build_pjreddie_entry(
        "yolov2", "AP 21.6", 608, 194,
        "9bb5bd2620624613483c8447bc713fe99e0a4af5f8e8d923b81520a162993574",
    ),
    "darknet-yolov3": _build_pjreddie_entry(
        "yolov3", "AP 33.0", 608, 236,
        "22489ea38575dfa36c67a90048e8759576416a79d32dc11e15d2217777b9a953",
    ),
    "darknet-yolov3-tiny": _build_yolov3_tiny_entry(),
    "darknet-yolov4": _build_alexeyab_entry(
        "yolov4", "AP 43.5", 608, 245, "darknet_yolo_v3_optimal",
        "a6d0f8e5c62cc8378384f75a8159b95fa2964d4162e33351b00ac82e0fc46a34",
    ),
    "darknet-yolov4-tiny": _build_alexeyab_entry(
        "yolov4-tiny", "AP50 40.2", 416, 23, "darknet_yolo_v4_pre",
        "f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e",
    ),
    "darknet-yolo-fastest": _build_yolo_fastest_entry(
        "yolo-fastest-1.1", "AP50 24.4", 1.4,
        "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
        "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
    ),
    "darknet-yolo-fastest-xl": _build_yolo_fastest_entry(
        "yolo-fastest-1.1-xl", "AP50 34.3", 3.7,
        "fac5fb41786c1f38f04972a658443b189f48720d7d117f9a044100e98a35b0c5",
        "c458427acc4fbeabceff4528ef7b65b066c0308ce599460f8ba299eba63abad3",
    ),
    "ultraface-rfb": _build_ultraface_entry(
        "ultraface_rfb", 1.2, "pretrained/version-RFB-320.pth",
        "c722b4427cc71642768baef6e15c659931b56f07425e5d2b0ec033ad41b145b3",
    ),
    "ultraface-rfb-onnx": _build_ultraface_entry(
        "ultraface", 1.3, "onnx/version-RFB-320.onnx",
        "34cd7e60aeff28744c657de7a3dc64e872d506741de66987f3426f2b79f88017",
    ),
    "yolox-nano": _build_yolox_entry("nano", "25.8", 416, 3.7),
    "yolox-tiny": _build_yolox_entry("tiny", "32.8", 416, 20),
    "yolox-s": _build_yolox_entry("s", "40.5", 640, 36),
    "yolox-m": _build_yolox_entry("m", "47.2", 640, 101),
    "yolox-l": _build_yolox_entry("l", "50.1", 640, 217),
    "yolox-x": _build_yolox_entry("x", "51.5", 640, 396),
    "yolox-darknet": _build_yolox_entry("darknet", "48.0", 640, 255),
}  # fmt: skip


def find_entry_by_hash(sha256: str) -> ZooEntry | None:
    """Return the entry whose weights have this SHA-256."""
    hashed_entries = (entry for entry in ZOO.values() if entry.files[0].sha256)
    return next(
        (entry for entry in hashed_entries if sha256.startswith(entry.files[0].sha256)), None
    )


def find_entry_by_cfg(weights_name: str, cfg_sha256: str) -> ZooEntry | None:
    """Return the Darknet entry with this cfg and file name, if its weights have no known hash."""
    expected = [(weights_name, ""), cfg_sha256]
    for entry in ZOO.values():
        weights, *others = entry.files
        if [(weights.path, weights.sha256), *(file.sha256 for file in others)] == expected:
            return entry
    return None


def describe_legacy_defect(name: str, card: Card) -> str | None:
    """Return a warning if an earlier release pulled this model with a known defect."""
    defect = ZOO[name].legacy_defect if name in ZOO else None
    if defect is None or card.format >= _FIXED_IN_FORMAT:
        return None
    entry = ZOO[name]
    has_published_weights = find_entry_by_hash(card.checkpoint_sha256) is entry
    if not has_published_weights and (entry.repository or card.labels != entry.labels):
        return None  # a user's own model with this name
    return f"This copy of {name} is from an earlier Peakbox, and {defect}."
