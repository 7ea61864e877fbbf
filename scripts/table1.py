"""Reproduce Table 1 of the GBN-HMM paper: the four models on synthetic samples."""

import typer

from jaxregime.studies.synthetic import synthetic_study


def main(
    quick: bool = False, seed: int = 0, samples: int = 50, variables: int = 4, concentration: float = 1.0
):
    """--quick takes four samples at one power. A --concentration below 1 makes the tables sharper."""
    size = {"samples": 4, "powers": [0.9]} if quick else {"samples": samples}
    print(synthetic_study(**size, variables=variables, concentration=concentration, seed=seed).summary())


if __name__ == "__main__":
    typer.run(main)
