"""MPNet's encoder."""

from spanloom.batching.batch import Layout
from spanloom.models.attention import AttentionPattern
from spanloom.models.bert.model import BertEncoder
from spanloom.models.mpnet.config import BUCKETS, MPNetConfig
from spanloom.models.t5.config import T5Config
from spanloom.models.t5.model import RelativeBias


class MPNetEncoder(BertEncoder):
    """BERT's encoder, in which all layers add one learned bias to their scaled scores."""

    def __init__(self, config: MPNetConfig) -> None:
        super().__init__(config)
        t5 = T5Config(num_heads=config.num_attention_heads, relative_attention_num_buckets=BUCKETS)
        self.bias = RelativeBias(t5, is_decoder=False)

    def pattern(self, layout: Layout) -> AttentionPattern:
        return super().pattern(layout).for_layer(self.bias(1 - layout.longest, layout.longest - 1))
