"""How the tables depend on each other, and the groups and inbox entries that they hold."""

from fastapi import APIRouter

router = APIRouter(tags=["Tables"])
