"""An endpoint's Prometheus metrics. docs/serving/endpoint.md lists them."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_BUCKETS = [0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30]
_PLAN_GAUGES = {
    "rate": ("rate", "Requests answered a second, over the last few seconds"),
    "predicted": ("predicted_rate", "Requests a second that the plan predicts for the present demand"),
    "min_throughput": ("floor", "Requests a second that the model is promised"),
    "misses_floor": ("floor_missed", "Whether the model asks for its floor and gets less"),
    "latency_target": ("latency_target_seconds", "The time within which a request should be answered"),
}


class EndpointMetrics(Collector):
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "duetto_model_requests", "Inference requests, by HTTP status", ["model", "status"], registry=registry
        )
        self._seconds = Histogram(
            "duetto_model_latency_seconds",
            "Time from a request's first byte to its answer",
            ["model"],
            registry=registry,
            buckets=_BUCKETS,
        )
        self._gauges: list[Metric] = []
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(model, status).inc()
        if status == 200:
            self._seconds.labels(model).observe(seconds)

    def scrape(self, in_progress: Mapping[str, int], plan: Mapping[str, Any]) -> bytes:
        self._gauges = [_gauge("requests_in_progress", "Requests accepted and not yet answered", in_progress)]
        for key, (name, meaning) in _PLAN_GAUGES.items():
            values = {each["name"]: each[key] for each in plan.get("networks", ()) if each.get(key) is not None}
            self._gauges.append(_gauge(name, meaning, values))
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        return iter(self._gauges)


def _gauge(name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"duetto_model_{name}", meaning, labels=["model"])
    for model, value in values.items():
        family.add_metric([model], float(value))
    return family
