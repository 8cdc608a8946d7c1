import pytest

from tests.support.generator import PROMPTS, serving

DOCUMENTS = {
    "ferry.md": "# Quillmoor\n\nThe ferry of Quillmoor has the captain Brandt. The seats in Quillmoor number 64.\n",
    "pump.txt": "Vexley\n\nThe pump of Vexley was designed by Salcedo. The fuel now used in Vexley is diesel.\n",
    "more/goat.md": "# Pellin\n\nThe goats of Pellin come from Portugal. The herd in Pellin numbers 23.\n",
}


@pytest.fixture
def generator():
    with serving() as running:
        yield running


@pytest.fixture
def documents(tmp_path):
    for name, text in DOCUMENTS.items():
        (path := tmp_path / "documents" / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
    return tmp_path / "documents"


@pytest.fixture
def arguments(config, generator, documents):
    """Of a run whose generator is the stand-in."""
    endpoint = {"url": generator.url, "model": "stand-in", "concurrency": 3, "retries": 2, "timeout_seconds": 1}
    return [config("data.train=documents", synthesize={"endpoint": endpoint, "times": 8}), *PROMPTS]
