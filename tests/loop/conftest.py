from tests.step.conftest import route as route
