"""A simulated Rock Pi, and random mixes for it. It lies outside the package, so no planner can look into it.

The planner is told the layer and transfer times, and one mean contention figure for each unit. The board adds:
- the overrun and the cost of a change of unit that the measured Rock Pi mappings show beyond those tables;
- each block's own slow-down beside busy units, between BetterTogether's measurements for dense convolutions and for
  its other stages, by the block's share of memory traffic, with a fixed scatter as wide as theirs. Cores are the Pixel
  7a's. The GPU is the Jetson's, since the Pixel's gets faster under load;
- pressure that grows with the other units' real use and with their memory traffic. That shape is assumed.
"""

import ast
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from msgspec import structs

from benchmarks.data import PROFILES
from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Network
from duetto.platform.chains.layers import memory_share
from duetto.platform.chains.rates import Floats, RateSolution, best_rates
from duetto.platform.chains.rock_pi_tables import ROCK_PI_UNITS, RockPiTables
from duetto.platform.hardware import Links, by_model
from duetto.platform.topology import DeviceGroup

SUBSTITUTE_UNITS = {"big": ("3A021JEHN02756", "big"), "little": ("3A021JEHN02756", "little"), "gpu": ("jetson", "cuda")}
CONVOLUTIONS = [0, 2, 4, 5, 6]  # These stages of the dense CNN are convolutions.


class SimulatedBoard:
    def __init__(self, profiles: Path = PROFILES) -> None:
        from duetto.policies.inference.layer_tracing import with_builtin_layers

        tables = RockPiTables(profiles / "rockpi-layers/Layers.csv")
        self.networks = {network.name: with_builtin_layers(network) for network in tables.networks()}
        self.evaluations = pl.DataFrame(_evaluations(tables, profiles / "rockpi-layers"))
        layers, transfers, unit_changes, total = self.evaluations.select(
            "layers", "transfers", "unit_changes", "measured"
        )
        relative = np.stack([layers / total, unit_changes / total], axis=1)
        self.overrun, self.change_seconds = np.linalg.lstsq(relative, ((total - transfers) / total).to_numpy())[0]
        self.slowdowns = {
            unit: _slowdowns(profiles / "better-together", *source) for unit, source in SUBSTITUTE_UNITS.items()
        }
        groups = [DeviceGroup("cpu", "big", cores=2), DeviceGroup("cpu", "little", cores=4), DeviceGroup("gpu", "gpu")]
        self.base_pool = DevicePool(by_model(groups), Links())
        told = [structs.replace(group, contention=round(self.slowdowns[group.model]["mean"], 2)) for group in groups]
        self.pool = DevicePool(by_model(told), Links())

    def loads(self, model: AnalyticModel, mappings: Mappings) -> Floats:
        """Return the true loads, by iterating between rates and contention until they agree."""
        compute = model.compute_seconds(mappings) * self.overrun
        moving = model.transfer_seconds(mappings), model.unit_changes(mappings) * self.change_seconds
        alone = model.sum_by_unit(mappings, sum(moving, compute))
        shares = np.array([memory_share(block.layers) for block in model.blocks])
        excess = np.take_along_axis(self._sensitivity(model, shares).T, mappings, axis=0)
        exposed = model.sum_by_unit(mappings, compute * excess)
        traffic = model.sum_by_unit(mappings, compute * (0.5 + shares)) / np.maximum(
            model.sum_by_unit(mappings, compute), 1e-12
        )
        pressure = np.ones(alone.shape[:2])
        for step in range(8):
            loads = alone + exposed * pressure[..., None]
            pushing = (loads * traffic * best_rates(loads, model.targets).rates[:, None]).sum(axis=2)
            felt = (pushing.sum(axis=1, keepdims=True) - pushing) / (len(model.units) - 1)
            pressure += (felt - pressure) / (1 + step / 2)
        return alone + exposed * pressure[..., None]

    def paced(self, model: AnalyticModel, mappings: Mappings) -> RateSolution:
        return best_rates(self.loads(model, mappings), model.targets)

    def _sensitivity(self, model: AnalyticModel, shares: Floats) -> Floats:
        """Entry `[block, unit]` is how much longer the block takes beside busy units."""
        names = [
            f"{model.networks[owner].name.partition('#')[0]} {block.name}"
            for owner, block in zip(model.owner, model.blocks, strict=True)
        ]
        scatter = np.array([np.random.default_rng(zlib.crc32(name.encode())).normal(size=3) for name in names])
        dense, other, spread = np.array(
            [[self.slowdowns[unit.model][key] for unit in model.units] for key in ("dense", "other", "spread")]
        )
        return np.maximum((1 + dense + shares[:, None] * (other - dense)) * np.exp(spread * scatter) - 1, 0)


def random_mix(networks: Sequence[Network], rng: np.random.Generator) -> list[Network]:
    """Draw three to five networks, with repeats allowed."""
    chosen = sorted(rng.integers(len(networks), size=rng.integers(3, 6)))
    return _with_demands([networks[index] for index in chosen], rng)


def _with_demands(networks: Sequence[Network], rng: np.random.Generator) -> list[Network]:
    """Together the floors would take 20 to 130% of the GPU alone."""
    shares = rng.dirichlet(np.full(len(networks), 3.0)) * rng.uniform(0.2, 1.3)
    return [
        network.changed(
            name=f"{network.name}#{number}",
            priority=float(rng.integers(1, 11)),
            min_throughput=share / sum(block.seconds["gpu"] for block in network.kernels),
        )
        for number, (network, share) in enumerate(zip(networks, shares, strict=True))
    ]


def members(mix: Sequence[Network]) -> tuple[str, ...]:
    return tuple(network.name.partition("#")[0] for network in mix)


def unseen_mixes(board: SimulatedBoard, count: int = 60) -> list[list[Network]]:
    """Training sees no mix of the same members as any of the first 60.

    Their priorities and floors are drawn a second time, since the first draw was used in designing the search.
    """
    rng, second = np.random.default_rng(2024), np.random.default_rng(2025)
    drawn = (members(random_mix(list(board.networks.values()), rng)) for _ in range(count))
    return [_with_demands([board.networks[name] for name in names], second) for names in drawn]


def _evaluations(tables: RockPiTables, folder: Path) -> Iterator[dict[str, object]]:
    """Yield each measured mapping with the cost model's prediction. Its layers ran one after another."""
    pool = DevicePool({unit: DeviceGroup("cpu", unit) for unit in ROCK_PI_UNITS.values()}, Links())
    for path in sorted(folder.glob("Evaluations_*.csv")):
        for graph, order, levels, total in (
            pl.read_csv(path).select("graph", "order", "freq", "total_time").drop_nulls().rows()
        ):
            network = tables.network(graph, [(*level, -1)[:2] for level in ast.literal_eval(levels)])
            model = AnalyticModel([network], pool)
            mapping = np.array([[list(model.pool.groups).index(ROCK_PI_UNITS[letter]) for letter in order]])
            yield {
                "network": network.name,
                "predicted": model.loads(mapping).sum(),
                "layers": model.compute_seconds(mapping).sum(),
                "transfers": model.transfer_seconds(mapping).sum(),
                "unit_changes": int(model.unit_changes(mapping).sum()),
                "measured": total / 1000,
            }


def _slowdowns(folder: Path, device: str, column: str) -> dict[str, float]:
    """Return how much longer work takes with all units busy: on average, for dense convolutions, and for the rest."""
    alone, busy = (
        [
            pl.read_csv(folder / device / app / f"{mode}.csv")
            .group_by("stage")
            .agg(pl.mean(column))
            .sort("stage")[column]
            .to_numpy()
            for app in ("cifar-dense", "cifar-sparse", "tree")
        ]
        for mode in ("normal", "fully")
    )
    ratios = np.log(np.concatenate(busy) / np.concatenate(alone))
    return {
        "mean": float(np.mean([loaded.sum() / idle.sum() for loaded, idle in zip(busy, alone, strict=True)]) - 1),
        "dense": float(np.expm1(ratios[CONVOLUTIONS].mean())),
        "other": float(np.expm1(np.delete(ratios, CONVOLUTIONS).mean())),
        "spread": float(ratios[CONVOLUTIONS].std()),
    }
