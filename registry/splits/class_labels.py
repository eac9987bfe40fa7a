"""Checks that a class index has the same meaning in every split of a Hugging Face data set."""

from collections.abc import Mapping
from typing import Any

from registry.errors import InputError


def require_consistent_class_labels(splits: Mapping[str, Any]) -> None:
    """Raise `InputError` if two `splits` map the same index of a `ClassLabel` column to different names.

    Sealbook stores only the indices and not the names, so a stage could not detect the mismatch later. It is
    not an error if one split's list of names is a prefix of another's.
    """
    first_seen: dict[tuple[str, int], tuple[str, str]] = {}  # (column, index) -> (split, class name)
    for split, table in splits.items():
        for column, feature in _get_features(table).items():
            for index, name in enumerate(_get_class_names(feature)):
                other_split, other_name = first_seen.setdefault((column, index), (split, name))
                if name != other_name:
                    raise InputError(
                        f'The ClassLabel column "{column}" has different names in the splits '
                        f'"{other_split}" and "{split}", so its index {index} stands for two classes.\n'
                        "Encode every split with one ClassLabel(names=...), starting from the class names. "
                        "If the indices are right as they are, cast the column to integers, as in "
                        f'cast_column("{column}", Value("int64")).'
                    )


def _get_features(table: Any) -> dict[str, Any]:
    """Return the Hugging Face feature type of each column of `table`, by column name.

    `table` is a `Dataset` or a dict of its columns. Columns that the `Dataset`'s format hides are omitted,
    and any other type of table gives an empty dict.
    """
    if isinstance(table, Mapping):
        return {str(name): getattr(column, "features", None) for name, column in table.items()}
    if not hasattr(type(table), "with_format"):
        return {}
    visible_columns = table.column_names if table.format["output_all_columns"] else table.format["columns"]
    return {name: table.features[name] for name in visible_columns}


def _get_class_names(feature: Any) -> list[str]:
    while hasattr(type(feature), "__dataclass_fields__") and hasattr(feature, "feature"):  # a list of labels
        feature = feature.feature
    return list(feature.names) if hasattr(feature, "int2str") else []
