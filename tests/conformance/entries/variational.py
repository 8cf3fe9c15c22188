from dubito import methods
from tests.conformance import Entry


def entry(name, kind, *arguments, **settings):
    return Entry(name, kind(*arguments, epochs=3, **settings), kind(*arguments, **settings))


ENTRIES = [
    Entry("MeanField", methods.MeanField(epochs=3), methods.MeanField(), whole_zoo=True),
    entry("MeanField-local", methods.MeanField, "local"),
    entry("MeanField-flipout", methods.MeanField, "flipout"),
    entry("MeanField-graves", methods.MeanField, "graves"),
    # Its doubt can fall away from the data.
    Entry(
        "VariationalDropout",
        methods.VariationalDropout(epochs=3),
        methods.VariationalDropout(),
        wary=False,
    ),
    entry("InducingWeights", methods.InducingWeights),
    entry("InducingWeights-ensemble", methods.InducingWeights, form="ensemble"),
]
