"""The number of training steps in each paper suite. A test checks them against the suites."""

SUITE_STEP_COUNTS = {
    "deaan": {
        "deaan-table3": 1_571_760,
        "deaan-table4": 2_311_200,
        "deaan-table5": 3_929_400,
        "deaan-table6": 3_536_460,
    },
    "irra": {"deaan-table3": 1_211_565},
    "bigru": {
        "cdgcn-table1": 656_560,
        "cdgcn-table2": 2_566_500,
        "cdgcn-table3": 2_566_500,
        "cdgcn-table9": 1_062_000,
    },
    "bert": {
        "cdgcn-table1": 520_720,
        "cdgcn-table2": 2_035_500,
        "cdgcn-table3": 2_035_500,
        "cdgcn-table4": 543_360,
        "cdgcn-table5": 1_086_720,
        "cdgcn-table6": 950_880,
        "cdgcn-table7": 950_880,
        "cdgcn-table8": 3_717_000,
        "cdgcn-table9": 1_062_000,
    },
}
"""Training steps on the official splits, by the timed model and at its batch size.

A baseline counts as the timed model that is most like it: CLIP, TBPS-CLIP and RDE as IRRA, and the
region models as CDGCN with the same text encoder. BLIP and RaSa are not counted.
"""
