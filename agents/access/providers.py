"""The providers that `PROVIDER:NAME` can name: each one's key, address and package."""

import os
from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Provider:
    name: str
    """As LangChain calls it."""
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    url: str = ""
    default_model: str = ""
    module: str = "langchain"
    """What its client is imported from."""
    extra: str = "langchain"
    """The extra of flopsmith that installs that module."""

    @property
    def key_variable(self) -> str | None:
        """The first that is set."""
        return next((name for name in self.key_variables if _variable(name)), None)

    @property
    def key(self) -> str:
        return _variable(self.key_variable or "")

    @property
    def url_from_environment(self) -> str | None:
        return next(filter(None, map(_variable, self.url_variables)), None)

    @property
    def is_installed(self) -> bool:
        return find_spec(self.module) is not None

    @property
    def install_command(self) -> str:
        return f"pip install 'flopsmith[{self.extra}]'"


OPENAI = Provider(
    "openai",
    ("OPENAI_API_KEY",),
    ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "https://api.openai.com/v1",
    "gpt-6.2-sol",
    "langchain_openai",
)
"""Also stands for every compatible endpoint, and so for each name that has no provider."""
ANTHROPIC = Provider(
    "anthropic",
    ("ANTHROPIC_API_KEY",),
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"),
    "https://api.anthropic.com",
    "anthropic:claude-sonnet-5-6",
    "langchain_anthropic",
    "anthropic",
)
GOOGLE = Provider(
    "google_genai",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ("GOOGLE_GEMINI_BASE_URL",),
    "https://generativelanguage.googleapis.com",
    "google_genai:gemini-4-neon",
    "langchain_google_genai",
    "google",
)
DEEPSEEK = Provider(
    "deepseek",
    ("DEEPSEEK_API_KEY",),
    ("DEEPSEEK_API_BASE", "DEEPSEEK_BASE_URL"),
    "https://api.deepseek.com/v1",
    "deepseek:deepseek-v4-pro",
    "langchain_openai",
)
BY_PREFERENCE = (OPENAI, ANTHROPIC, GOOGLE, DEEPSEEK)

# LangChain's other names, but for `huggingface`, which would load torch beside the keys.
_OTHERS = """anthropic_bedrock azure_ai azure_openai baseten bedrock bedrock_converse
    bedrock_mantle_anthropic bedrock_mantle_openai cohere fireworks google_anthropic_vertex
    google_vertexai groq ibm langsmith litellm meta mistralai nvidia ollama openrouter perplexity
    together upstage xai"""
PROVIDERS = {row.name: row for row in (*BY_PREFERENCE, *map(Provider, _OTHERS.split()))}

_OTHER_KEYS = """ANTHROPIC_AUTH_TOKEN AWS_BEARER_TOKEN_BEDROCK AZURE_OPENAI_AD_TOKEN CO_API_KEY
    LANGCHAIN_API_KEY LANGSMITH_GATEWAY_API_KEY MISTRAL_API_KEY OPENAI_ADMIN_KEY PPLX_API_KEY"""
KEY_VARIABLES = frozenset(
    [
        *(name for provider in BY_PREFERENCE for name in provider.key_variables),
        *(f"{name.upper()}_API_KEY" for name in PROVIDERS),
        *_OTHER_KEYS.split(),
    ]
)


def split_name(model: str) -> tuple[Provider, str]:
    """A model's provider, and its name there. `qwen3:30b` is one name: `qwen3` is no provider."""
    prefix, colon, name = model.partition(":")
    return (PROVIDERS[prefix], name) if colon and prefix in PROVIDERS else (OPENAI, model)


def keys_in_environment() -> list[str]:
    """Every provider's, the longest first, as one key may contain another."""
    return sorted(filter(None, map(_variable, KEY_VARIABLES)), key=len, reverse=True)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
