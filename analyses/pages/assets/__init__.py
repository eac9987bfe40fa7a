"""The HTML, JavaScript and CSS files of the interactive widgets (explorers) in the studies' reports."""
