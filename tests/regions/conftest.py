import pytest


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    """Tiny networks need fewer steps."""
    descent = "pintune._regions.repair.descent"
    for name, value in {"STEPS": 24, "WARMING": 6, "SHARES": (1.0, 0.3), "FIRST_CUTS": 100}.items():
        monkeypatch.setattr(f"{descent}.{name}", value)
    monkeypatch.setattr(f"{descent}.CUTS", 100)
    monkeypatch.setattr("pintune._regions.repair.natural.DRAWS", 8)
    monkeypatch.setattr("pintune._regions.repair.natural.TRUST", 0.05)
    monkeypatch.setattr("pintune._regions.repair.ordinary.MOST_ROWS", 4000)
