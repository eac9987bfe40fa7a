"""The templates, styles and scripts that every report embeds."""
