"""From symptoms to findings: place one, test the causes, grant the mistake, and look again."""
