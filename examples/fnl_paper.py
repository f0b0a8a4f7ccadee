"""Reproduce arXiv:2607.01314 on approximate halos: python examples/fnl_paper.py OUT

A configuration can be a dictionary, which is convenient for this many fits.
"""

import sys

from jaxmf.pipeline import FnlAnalysis

BINS, TRUTHS = ("LRG1", "LRG2", "LRG3"), (0, 30, -30)
ASSEMBLY_BIAS = {"b_cen": -0.04, "b_sat": -0.17}


def make_sample(preset: str, f_nl: int, **hod: float) -> dict:
    name = f"{preset}{f_nl:+}" + "-AB" * bool(hod)
    mock = {"f_nl": f_nl, "hod": hod, "phase": 0}  # one phase, so that the fits can be compared
    mock |= {"log_m_min": 12.0, "allow_truncation": True}  # faster, but loses 5% of LRG3
    section = {"name": name, "preset": preset, "prior": preset, "mock": mock}
    # The published covariance counts the shot noise twice. Omit this key in your own analysis.
    return section | {"covariance_recipe": "paper"}


def make_fit(label: str, presets: tuple[str, ...], f_nl: int, suffix: str = "", **options) -> dict:
    samples = [f"{preset}{f_nl:+}{suffix}" for preset in presets]
    return {"name": f"{'+'.join(presets)} at {f_nl}, {label}", "samples": samples, **options}


def build_config() -> dict:
    priors = [{"name": name, "preset": name, "halos": {}} for name in BINS]
    lrg3 = {"preset": "LRG3", "halos": {}}
    priors += [
        lrg3 | {"name": "LRG3 with assembly bias", "hod": ASSEMBLY_BIAS},
        lrg3 | {"name": "LRG3 from c000 and c004", "halos": {"cosmologies": ["c000", "c004"]}},
    ]
    samples = [make_sample(name, f_nl) for name in BINS for f_nl in TRUTHS]
    samples += [make_sample("LRG3", f_nl, **ASSEMBLY_BIAS) for f_nl in TRUTHS[:2]]

    fits, last_bin = [], BINS[2:]
    for f_nl in TRUTHS:
        for name in BINS:  # Table 4
            fits.append(make_fit("no prior", (name,), f_nl, mode="bfnl", priors=[]))
            fits.append(make_fit("bfnl", (name,), f_nl, mode="bfnl"))
        fits += [make_fit(mode, last_bin, f_nl, mode=mode) for mode in ("bphi", "b-p")]  # Table 5
        fits += [make_fit("bfnl", BINS[first:], f_nl, mode="bfnl") for first in (1, 0)]  # Table 6
    for f_nl in TRUTHS[:2]:  # Table 7
        fits.append(make_fit("assembly bias in the data", last_bin, f_nl, "-AB", mode="bfnl"))
        fits.append(
            make_fit(
                "and in the prior", last_bin, f_nl, "-AB", mode="bfnl", priors=[priors[3]["name"]]
            )
        )
    for k_max in (0.06, 0.08):  # appendix B
        fits.append(make_fit(f"k < {k_max}", BINS, -30, mode="bfnl", k_max=k_max))
    fits.append(make_fit("bphi", BINS, 30, mode="bphi", corner=True))
    return {"title": "f_NL with b_phi priors", "priors": priors, "samples": samples, "fits": fits}


if __name__ == "__main__":
    analysis = FnlAnalysis(build_config(), sys.argv[1] if len(sys.argv) > 1 else "fnl_paper")
    analysis.run(progress=lambda stage, count, total: print(f"{stage}: {count} of {total}"))
    print(analysis.table())
