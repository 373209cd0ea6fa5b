// The theme searches in a Web Worker, which a page that is opened from a folder may not start. There, this runs the
// worker's script in a hidden frame. The theme would fetch such a stand-in from the network, but for this file's name.
"use strict";
if (location.protocol === "file:") {
  window.Worker = class extends EventTarget {
    constructor(url) {
      super();
      // Indexing holds up the page, so it waits until the reader goes to the search box.
      this.scope = new Promise(resolve => {
        const start = () => this.load(url, resolve);
        document.querySelector(".md-search__input").addEventListener("focus", start, { once: true });
      });
    }

    load(url, resolve) {
      const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { hidden: true }));
      const scope = frame.contentWindow, script = scope.document.createElement("script");
      scope.postMessage = data => this.dispatchEvent(new MessageEvent("message", { data }));
      scope.document.body.append(Object.assign(script, { src: url, onload: () => resolve(scope) }));
    }

    postMessage(data) {
      this.scope.then(scope => scope.dispatchEvent(new MessageEvent("message", { data })));
    }
  };
}
