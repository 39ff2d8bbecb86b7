"""The catalogue's data.

Each entry is `model GB:MiB...`: for each size on the box, what drivers commonly report. The first
size is the one that a bare name stands for. Drivers before 510 leave out what they keep for
themselves, so `MiB-MiB` gives their figure and that of newer ones, with ECC as it is by default.
"""

# The driver's names for these go on freely after the model: A100-SXM4-40GB, H100 80GB HBM3.
DATA_CENTRE = {
    "3.0": "K520 4:4037",
    "3.5": "K20 5:4743, K20X 6:5700, K40 12:11441",
    "3.7": "K80 12:11441",
    "5.0": "M10 8:8129-8192",
    "5.2": "M4 4:4038, M6 8:7613, M40 12:11448-11520 24:22945-23040, M60 8:7618-7680",
    "6.0": "P100 12:12198-12288 16:16280-16384",
    "6.1": "P4 8:7611-7680, P6 16:15360, P40 24:22919-23040",
    "7.0": "V100 16:16160-16384 32:32510-32768, V100S 32:32510-32768",
    "7.5": "T4 16:15109-15360, T4G 16:15360",
    "8.0": "A30 24:24258-24576, A100 40:40536-40960 80:81251-81920, "
    "A800 40:40960 80:81251-81920, AX800 80:81920, PG506-230 96:98304, PG506-232 96:98304",
    "8.6": "A2 16:15356, A10 24:22731-23028, A10G 24:22731-23028, A10M 24:23028, A16 16:15356, "
    "A40 48:45634-46068",
    "8.9": "L2 24:23034, L4 24:23034, L20 48:46068, L40 48:46068, L40G 24:23034, L40S 48:46068",
    "9.0": "H20 96:97871 141:143771, H100 80:81559 94:95830, H200 141:143771, "
    "H800 80:81559 94:95830, GH200 96:97871 144:146831",
    "10.0": "B200 180:183359, GB200 186:189471",
    "10.3": "B300 288:275040, GB300 288:284208 252:256703",
    "12.1": "GB10 128:122570",
}

# Here one more word makes another card: RTX 2080 Ti, RTX 4000 Ada, RTX 4090 Laptop GPU.
DESKTOP = {
    "3.0": "K600 1:979, K2000 2:1999, K4000 3:3017, K4200 4:4036, K5000 4:4036, GTX 680 2:1999, "
    "GTX 760 2:1999, GTX 770 2:1999",
    "3.5": "K5200 8:8126, K6000 12:12206, GTX 780 3:3020, GTX 780 Ti 3:3020, GTX TITAN 6:6083, "
    "GTX TITAN Black 6:6083, GTX TITAN Z 6:6083",
    "5.0": "K620 2:2002, K1200 4:4043, K2200 4:4043, GTX 750 Ti 2:2002",
    "5.2": "M2000 4:4043, M4000 8:8126, M5000 8:8126, M6000 12:12212 24:24476, GTX 950 2:2002, "
    "GTX 960 2:2002 4:4043, GTX 970 4:4043, GTX 980 4:4043, GTX 980 Ti 6:6083, "
    "GTX TITAN X 12:12212",
    "6.0": "GP100 16:16278",
    "6.1": "P400 2:1998, P600 2:1998, P620 2:1998, P1000 4:4040, P2000 5:5059, P2200 5:5059, "
    "P4000 8:8119, P5000 16:16278, P6000 24:24449, GT 1030 2:2001, GTX 1050 2:2000 3:3019, "
    "GTX 1050 Ti 4:4040, GTX 1060 3:3019 6:6078, GTX 1070 8:8119, GTX 1070 Ti 8:8119, "
    "GTX 1080 8:8119, GTX 1080 Ti 11:11178, TITAN X Pascal 12:12196, TITAN Xp 12:12196",
    "7.0": "GV100 32:32508, TITAN V 12:12066",
    "7.5": "T400 2:1875 4:4096, T600 4:3911, T1000 4:3911 8:8192, RTX 4000 8:7982, "
    "RTX 5000 16:16125, RTX 6000 24:24220, RTX 8000 48:48601, GTX 1650 4:3911, "
    "GTX 1650 SUPER 4:3911, GTX 1660 6:5944, GTX 1660 SUPER 6:5944, GTX 1660 Ti 6:5944, "
    "RTX 2060 6:5934 12:12288, RTX 2060 SUPER 8:7982, RTX 2070 8:7982, RTX 2070 SUPER 8:7982, "
    "RTX 2080 8:7982, RTX 2080 SUPER 8:7982, RTX 2080 Ti 11:11019, TITAN RTX 24:24220",
    "8.6": "RTX A400 4:4094, RTX A1000 8:8188, RTX A2000 6:6138 12:12282, RTX A4000 16:16376, "
    "RTX A4500 20:20470, RTX A5000 24:24564, RTX A5500 24:24564, RTX A6000 48:49140, "
    "RTX 3050 6:6144 8:8192, RTX 3060 8:8192 12:12288, RTX 3060 Ti 8:8192, RTX 3070 8:8192, "
    "RTX 3070 Ti 8:8192, RTX 3080 10:10240 12:12288, RTX 3080 Ti 12:12288, RTX 3090 24:24576, "
    "RTX 3090 Ti 24:24564",
    "8.9": "RTX 2000 Ada 16:16380, RTX 2000E Ada 16:16380, RTX 4000 Ada 20:20475, "
    "RTX 4000 SFF Ada 20:20475, "
    "RTX 4500 Ada 24:24570, RTX 5000 Ada 32:32760, RTX 5880 Ada 48:49140, RTX 6000 Ada 48:49140, "
    "RTX 4060 8:8188, RTX 4060 Ti 8:8188 16:16380, RTX 4070 12:12282, RTX 4070 SUPER 12:12282, "
    "RTX 4070 Ti 12:12282, RTX 4070 Ti SUPER 16:16376, RTX 4080 16:16376, "
    "RTX 4080 SUPER 16:16376, RTX 4090 24:24564, RTX 4090 D 24:24564",
    "12.0": "RTX PRO 2000 16:16311, RTX PRO 4000 24:24467, RTX PRO 4500 32:32623, "
    "RTX PRO 5000 48:48935 72:73415, RTX PRO 6000 96:97887, RTX 5050 8:8151, RTX 5060 8:8151, "
    "RTX 5060 Ti 8:8151 16:16311, RTX 5070 12:12227, RTX 5070 Ti 16:16303, RTX 5080 16:16303, "
    "RTX 5090 32:32607, RTX 5090 D 32:32607, RTX 5090 D v2 24:24455, "
    "RTX PRO 4000 SFF 24:24467, RTX 6000D 84:85651",
}

# Letters after these tell only the cooler or, of a virtual GPU, the board: K40m, GRID A100DX-80C.
SUFFIXES = {
    "K20": "c m s",
    "K20X": "m",
    "K40": "c d m s t",
    "P100": "c x",
    "V100": "d dx l x",
    "RTX 6000": "p",
    "RTX 8000": "p",
    "A100": "d dx x",
    "A800": "d dx",
    "H20": "x",
    "H100": "l xl xm xs",
    "H200": "x",
    "H800": "l xm",
    "GH200": "l",
    "B200": "x",
    "B300": "x",
}

# Data-centre cards whose name is the same in each size.
NAMED_WITHOUT_SIZE = ("GB300",)

# Cards that the driver names by their board.
BOARDS = {"pg509 210": "A100 SXM4 80GB"}

# The capabilities of each architecture, least and most.
ARCHITECTURES = {
    "kepler": ((3, 0), (3, 7)),
    "maxwell": ((5, 0), (5, 3)),
    "pascal": ((6, 0), (6, 2)),
    "volta": ((7, 0), (7, 2)),
    "turing": ((7, 5), (7, 5)),
    "ampere": ((8, 0), (8, 7)),
    "ada": ((8, 9), (8, 9)),
    "lovelace": ((8, 9), (8, 9)),
    "adalovelace": ((8, 9), (8, 9)),
    "hopper": ((9, 0), (9, 0)),
    "blackwell": ((10, 0), (12, 1)),
}

# The desktop cards of each product line, as a pattern for the start of their names. `tesla` is
# every data-centre card.
PRODUCT_LINES = {
    "geforce": r"GT|RTX \d0[5-9]0",
    "quadro": r"[KMPT]\d|G[PV]100|RTX (A|PRO|\d(000|500|880))",
    "titan": r"(GTX )?TITAN",
    "gtx": r"GTX",
    "rtx": r"(TITAN )?RTX",
}

# Words that stand for a size of GPU memory. The GH200's figures count its CPU's memory.
SIZE_WORDS = {
    ("H20", 141): ("3e",),
    ("H100", 94): ("nvl",),
    ("H800", 94): ("nvl",),
    ("GH200", 96): ("120gb", "480gb"),
}

# What MIG slices report, by the GB in their profile.
SLICE_MIB = {5: 4864, 6: 5952, 10: 9728, 12: 11008, 18: 16384, 20: 19968, 40: 40192, 80: 80384}

# Sites' own GRES types.
SITE_LABELS = {
    "p100l": "P100 16GB",
    "v100l": "V100 32GB",
    "v100d": "V100 32GB",
    "a100l": "A100 80GB",
    "a100d": "A100 80GB",
    "h100l": "H100 NVL",
    "titanx": "GTX TITAN X",
    "a6000ada": "RTX 6000 Ada",
}
