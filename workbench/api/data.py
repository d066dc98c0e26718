"""A look at a Config's data, as its run would read and cut it."""

from workbench.config import Config
from workbench.data.read import read_pairs
from workbench.data.summary import Summary, summarise
from workbench.data.tokens import load_tokenizer
from workbench.rules import implied
from workbench.weights.source import find_model

SUMMARY_READS = ("data", "columns", "model", "chat_template", "max_seq_len", "max_prompt_len")


def summarise_data(config: Config) -> Summary:
    """The layout, counts and lengths of `config.data`, and which pairs the limits cut, and where. Loads no weights."""
    tokenizer = load_tokenizer(find_model(config.model).tokenizer_folder, config.chat_template)
    max_prompt_len = config.max_prompt_len or implied(config)["max_prompt_len"]
    return summarise(read_pairs(config.data, config.columns), tokenizer, config.max_seq_len, max_prompt_len)
