"""The papers' own figures, in percent, to print beside ours. Nothing here was measured by this project."""

_MICO = ("OCI-to-M", "OMI-to-C", "OCM-to-I", "ICM-to-O")
_WCS = ("CS-to-W", "SW-to-C", "CW-to-S")
_SIW_M = (
    "Replay",
    "Print",
    "HalfMask",
    "SiliconeMask",
    "TransparentMask",
    "PaperMask",
    "MannequinHead",
    "Obfuscation",
    "Impersonation",
    "Cosmetic",
    "FunnyeyeGlasses",
    "PaperGlasses",
    "PaperCut",
)


def _table(folds: tuple[str, ...], **columns: tuple[float, ...]) -> dict[str, dict[str, float]]:
    return {fold: {name: values[i] for name, values in columns.items()} for i, fold in enumerate(folds)}


# (method, protocol) -> the paper's table, and each fold's figures
PUBLISHED = {
    ("s-adapter", "mico"): (
        "S-Adapter, Table I",
        _table(_MICO, HTER=(3.43, 6.32, 7.16, 7.21), AUC=(99.50, 97.82, 97.61, 98.00)),
    ),
    ("s-adapter", "limited-source"): (
        "S-Adapter, Table II",
        _table(("MI-to-C", "MI-to-O"), HTER=(17.93, 19.76), AUC=(89.56, 86.87)),
    ),
    ("s-adapter", "few-shot"): (
        "S-Adapter, Table III",
        _table(_MICO, HTER=(2.38, 3.82, 1.76, 4.24), AUC=(99.72, 99.52, 99.81, 99.21)),
    ),
    ("s-adapter", "siw-m"): (
        "S-Adapter, Table IV",
        _table(
            _SIW_M,
            ACER=(8.93, 4.08, 1.81, 2.02, 1.61, 0.39, 0.62, 4.00, 1.09, 6.60, 13.09, 0.54, 0.43),
            EER=(5.38, 3.48, 1.67, 2.96, 1.36, 0.00, 0.00, 4.35, 0.00, 7.20, 10.25, 0.48, 0.23),
        ),
    ),
    ("s-cptl", "mico"): (
        "S-CPTL, Table 1",
        _table(_MICO, HTER=(1.43, 0.89, 6.86, 4.12), AUC=(99.17, 99.00, 98.63, 99.02)),
    ),
    ("s-cptl", "wcs"): ("S-CPTL, Table 2", _table(_WCS, HTER=(8.99, 12.78, 9.48), AUC=(94.01, 91.64, 95.83))),
    ("s-cptl", "wcs+celeba-spoof"): (
        "S-CPTL, Table 2",
        _table(_WCS, HTER=(4.42, 9.59, 10.97), AUC=(99.30, 96.73, 97.40)),
    ),
}
