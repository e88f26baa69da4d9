"""The server's Prometheus metrics. They have text-embeddings-inference's names, so that its dashboards work."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = tuple(2**power for power in range(10))


class Metrics:
    """Each server has a registry of its own, so that one process can run several."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("te_request_count", "Requests for predictions.", registry=registry)
        self.successes = Counter("te_request_success", "Requests that were answered.", registry=registry)
        self.failures = Counter("te_request_failure", "Requests that were not, by cause.", ["err"], registry=registry)
        self.queue_size = Gauge("te_queue_size", "Requests that wait for the model.", registry=registry)
        self.request_seconds = self._histogram("te_request_duration", "Seconds until a request's answer.", _SECONDS)
        self.queue_seconds = self._histogram("te_request_queue_duration", "Seconds until its batch began.", _SECONDS)
        self.model_seconds = self._histogram("te_request_inference_duration", "Seconds that its batch took.", _SECONDS)
        self.batch_size = self._histogram("te_batch_next_size", "Inputs in a batch.", _SIZES)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(name, description, buckets=buckets, registry=self.registry)
